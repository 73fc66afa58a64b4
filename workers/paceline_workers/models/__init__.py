"""Forward passes, composed from the operators of a back end."""
