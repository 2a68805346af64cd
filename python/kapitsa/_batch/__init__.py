"""A file of requests, answered on this machine or on Ray, in a job that can be resumed."""
