"""The `segwright` command and the scoring that training shares with it."""
