"""Encoded audio, images and video to arrays. The libraries are an extra, and are imported only when they are used."""
