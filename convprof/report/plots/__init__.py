"""The plots of a report, one family to a file."""
