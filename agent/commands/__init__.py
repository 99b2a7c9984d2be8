"""One module for each command of `ids-agent`, holding a function of the same name."""
