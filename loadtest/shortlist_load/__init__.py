"""The load tester behind `shortlist load`."""
