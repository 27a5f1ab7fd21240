"""What runs next and what each request owns. Integers only: no tensor library."""
