"""The ways in which a cell can be split over ranks."""
