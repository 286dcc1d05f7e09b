"""The time grid and the tables that the stages of the search share."""
