"""Turns what a request asks of a model's thinking into what its template and its sampler take."""
