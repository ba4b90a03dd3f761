from refcomm.cli import main

raise SystemExit(main())
