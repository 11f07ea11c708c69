"""Request to jobs to reply: the one path behind every front end."""
