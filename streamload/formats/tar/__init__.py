"""WebDataset's tar archives."""
