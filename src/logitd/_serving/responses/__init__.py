"""`/v1/responses`, as a translation to and from chat."""
