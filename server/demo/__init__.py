"""`ids-server demo`: a fleet of real processes that learns an attack class from generated airport traffic."""
