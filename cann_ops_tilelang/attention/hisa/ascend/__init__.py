"""The HISA indexer on the Ascend 950: one kernel file a stage, and their launcher."""
