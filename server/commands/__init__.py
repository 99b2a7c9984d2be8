"""One module for each command of `ids-server`, with a function of the same name.

Commands import their dependencies inside that function, so that start-up loads only what one command needs.
"""
