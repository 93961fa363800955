"""One reader for each way of laying data out on disk. `reader.py` has their interface.

To add a layout, write a function and name it below. The first that recognises a folder reads it.
"""

from discreta.data.layouts import archives, coco, directories, listings, sidecars
from discreta.data.layouts.reader import Reader

LABEL_READERS: tuple[Reader, ...] = (
    archives.idx_files,
    archives.shards,
    listings.split_tables,
    listings.label_table,
    directories.split_folders,
    listings.table_beside_folders,
    directories.inner_folder,
    directories.class_folders,
)
CAPTION_READERS: tuple[Reader, ...] = (
    archives.shards,
    coco.splits,
    listings.metadata_at_top,
    coco.single_file,
    listings.split_tables,
    directories.split_folders,
    listings.metadata_in_subfolders,
    sidecars.caption_files,
)
