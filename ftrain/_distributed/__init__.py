"""Distributed training: process groups, sharding, and the collectives of a step."""
