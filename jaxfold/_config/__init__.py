"""Schedules as plain data, and the saved tunings that hold them. Knows neither loops nor targets."""
