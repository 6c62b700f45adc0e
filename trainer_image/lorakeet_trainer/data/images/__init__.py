"""Fetches, stores and opens the images that rows name. A job without images runs none of this code."""
