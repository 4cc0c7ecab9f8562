"""Why maps fail to fit their timelines."""
