"""Gives a vision-language model its images. A job without images imports only parts.py."""
