"""Evaluators, one a file, and the searches and probes that they share."""
