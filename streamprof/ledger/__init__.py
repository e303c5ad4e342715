"""The collector and the live set: events in, batches of lifetimes out."""
