"""Finds a family's model class, and corrects it where the library's is wrong."""
