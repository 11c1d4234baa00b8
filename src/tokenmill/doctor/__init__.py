"""What `tokenmill doctor` checks. Its own process imports no other package, since any may be broken."""
