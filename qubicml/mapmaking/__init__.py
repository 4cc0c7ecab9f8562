"""From a dataset to maps, with their noise and goodness of fit."""
