"""A dataset's stored files, each read checked against its checksum."""
