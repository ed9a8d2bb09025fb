"""The commands, each in the module of its name.

A command is a function under the `command` decorator. Its parameters are its arguments and options,
and its docstring is its help, in which the line after `\\b` is not wrapped.
"""
