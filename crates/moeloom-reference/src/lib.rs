//! Plain scalar versions of moeloom's operators.
