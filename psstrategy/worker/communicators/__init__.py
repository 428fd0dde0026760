"""What each mode does with pulls and pushes."""
