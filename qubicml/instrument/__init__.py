"""The telescope: its parts, its beams and its photon noise."""
