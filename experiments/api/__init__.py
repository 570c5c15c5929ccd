"""What `import subspan` offers of the studies: `ask`, `load` and their result."""
