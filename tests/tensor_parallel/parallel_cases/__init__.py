"""What each rank runs in test_tensor_parallel.py. A case takes the `Setting` it runs in."""
