"""Readers and writers of file formats that several tasks share."""
