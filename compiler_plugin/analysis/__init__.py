"""Connects the ops to the planners, so that neither imports the other."""
