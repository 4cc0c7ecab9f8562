"""One run from timelines to a cleaned CMB and r."""
