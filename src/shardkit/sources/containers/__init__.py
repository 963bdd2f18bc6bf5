"""Sources whose images lie inside other files: archives, Parquet, TFRecords and rows of bytes.

Such a file is a *container*, and what it holds are its *members*. One pass over a container gives
a listing like a folder's, which also says where each member's bytes can be read: in the container
itself, or else in the spool. From there on, the code for folders and for lists does the work.

    names       which file is a container, and what a path into an archive means
    members     what a reader yields, and the columns of a listing
    fields      from the fields beside an image to its label, split and meta
    zips, tars, parquet, tfrecords
                a reader for each format, over `streams`
    spool       temporary storage for members that cannot be read in place
    listing     from containers to their listing
    fetching    from the rows of a listing to their bytes
    archives    archives as the source, and as the image root of a list; `webdataset` adds to it
    records     Parquet files and TFRecords as the source
    rows        rows that bring their images as bytes
    opening     which SOURCE is which of these
"""
