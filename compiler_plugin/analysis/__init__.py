"""Joins the ops to the planners, which do not know each other."""
