"""Speed measurements. Run each as a module from the checkout; docs/performance.md has the method."""
