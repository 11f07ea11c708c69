"""The request and the reply of `/v1/responses`."""
