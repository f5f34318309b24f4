"""Chooses kernels: lists the legal configurations of a problem and scores them. No IR here."""
