"""Which rows meet: planners behind the interfaces of torch."""
