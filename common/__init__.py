"""What every task shares: configuration, errors, processes, data loading and checkpoint files."""
