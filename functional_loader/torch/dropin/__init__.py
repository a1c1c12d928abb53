"""The `DataLoader` that takes a dataset and the arguments of torch's own.

| module | job |
|---|---|
| `loader` | the public class, which derives from torch's |
| `iterator` | one pass: draws indices, asks the workers, and keeps the place |
| `fetching` | makes batches, in a worker or inline |
| `sampling` | runs the sampler, and brings it back to a place |
| `reading` | iterates a sampler or an `IterableDataset`, and finds a place in it again |
| `seeding` | keeps random draws apart from the trainer's |
| `fit_loop` | adapts saving and loading to Lightning |
| `state` | the place, and its saved form |
"""
