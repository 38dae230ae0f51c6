"""The ranks of a job, and how they tell each other their progress."""
