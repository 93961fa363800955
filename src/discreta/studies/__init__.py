"""A study: every model under every condition, over seeds, from one config."""
