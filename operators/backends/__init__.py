"""What runs a pass over the samples."""
