"""Starting an org, and certifying and benchmarking its roles."""
