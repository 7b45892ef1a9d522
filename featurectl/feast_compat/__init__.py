"""Feast's SDK on a featurectl project, and Feast's repositories as `.feat` files. Only this imports Feast."""
