"""Times Warploom beside its peers. Run `python -m bench --help`."""
