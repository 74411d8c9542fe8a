"""`plan`: memory and traffic from shapes alone."""
