"""Benchmarks, and the scripts that record figures in results/ and render them into the docs."""
