"""A soak of the real server: python -m tools.soak --help"""
