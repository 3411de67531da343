"""Estimators and update rules."""
